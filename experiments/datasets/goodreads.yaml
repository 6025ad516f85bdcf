# Goodreads, comics and graphic novels (Wan and McAuley, 2018); for academic use only.
# The paper names no genre and no filter, so this follows that of CDs, on books that the user rated.
data:
  path: https://mcauleylab.ucsd.edu/public_datasets/gdrive/goodreads/byGenre/goodreads_interactions_comics_graphic.json.gz
  items: https://mcauleylab.ucsd.edu/public_datasets/gdrive/goodreads/byGenre/goodreads_books_comics_graphic.json.gz
  since: 2017-08-01
  min_items: 7000
  min_rating: 1
  min_user_events: 5
  min_item_events: 5
