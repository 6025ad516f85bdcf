# Amazon 2018 Musical Instruments (Ni, Li and McAuley, 2019). The paper gives no filter, so this is that of CDs.
data:
  path: https://mcauleylab.ucsd.edu/public_datasets/data/amazon_v2/categoryFilesSmall/Musical_Instruments_5.json.gz
  items: https://mcauleylab.ucsd.edu/public_datasets/data/amazon_v2/metaFiles2/meta_Musical_Instruments.json.gz
  since: 2017-10-01
  until: 2018-11-01
  min_items: 5000
  min_user_events: 5
  min_item_events: 5
  max_title_words: 20
