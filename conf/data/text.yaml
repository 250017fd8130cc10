# @package _global_
# A table with a column of text, through a pretrained encoder (the text extra)
defaults:
  - _common@data
  - _self_
  - override /strategy: fedavg

data:
  _target_: fedsim.data.readers.text.Text
  path: ???  # a file; or a folder or glob, with a file a client
  text: text  # the column with the text
  target: ???  # the column to predict
  client: null  # the column that says whose row it is
  encoder: google-bert/bert-base-uncased  # a folder, or a name on the Hugging Face hub
  download: false  # true fetches the encoder if it isn't there
  form: embeddings  # embeddings (from the frozen encoder) or tokens (ids, for model=bert)
  max_tokens: 256  # a longer text is cut
  max_rows: null  # a random sample of so many rows; null takes all
  missing: impute  # for an empty text: impute (encode it as it is), drop or error
  device: ${device}  # where the embeddings are computed
  scale: none

  # As in csv.yaml.
  as_written: []
  columns: null
  task: auto
  positive: null
  na_values: {}
  test_path: null
  delimiter: null
  decimal: null
  thousands: null
  encoding: null
  header_line: null
  sheet: null
  date_format: null
