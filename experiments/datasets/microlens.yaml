# MicroLens-50k (Ni et al., 2023). The paper gives no filter, so this follows that of CDs, less the limit on words.
data:
  path: https://recsys.westlake.edu.cn/MicroLens-50k-Dataset/MicroLens-50k_pairs.csv
  items: https://recsys.westlake.edu.cn/MicroLens-50k-Dataset/MicroLens-50k_titles.csv
  since: 2022-08-01
  min_items: 5000
  min_user_events: 5
  min_item_events: 5
