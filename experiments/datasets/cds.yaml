# Amazon 2018 CDs and Vinyl (Ni, Li and McAuley, 2019), filtered as LatentR3 does for the paper's split.
data:
  path: https://mcauleylab.ucsd.edu/public_datasets/data/amazon_v2/categoryFilesSmall/CDs_and_Vinyl_5.json.gz
  items: https://mcauleylab.ucsd.edu/public_datasets/data/amazon_v2/metaFiles2/meta_CDs_and_Vinyl.json.gz
  since: 2017-10-01
  until: 2018-11-01
  min_items: 5000
  min_user_events: 5
  min_item_events: 5
  max_title_words: 20
