# @package _global_
# A table with a column of text, through a pretrained encoder (the text extra)
defaults:
  - _common@data
  - _self_
  - override /strategy: fedavg

data:
  _target_: fedsim.data.tables.text.Text
  path: ???  # a file, or a folder or glob with a file for each client
  text: text  # the column with the text
  target: ???  # the column to predict
  client: null  # the column that says whose row it is
  encoder: google-bert/bert-base-uncased  # a folder, or a name on the Hugging Face hub
  download: false  # true fetches the encoder if it isn't there
  form: embeddings  # embeddings from the frozen encoder, or tokens for a model such as bert
  max_tokens: 256  # a longer text is cut to this length
  max_rows: null  # the size of a random sample of the rows; null takes all
  missing: impute  # what to do about an empty text: impute (encode it as it is), drop or error
  device: ${device}  # where the embeddings are computed
  scale: none

  # As in csv.yaml.
  as_written: []  # columns whose categories stay as written, so that 038.1 is not 38.1 and NA is a level
  level_order: stored  # stored keeps a file's factors, with their order of levels; sorted goes by value or spelling
  columns: null  # the columns' names, for a file with no header
  task: auto  # auto, regression or classification
  positive: null  # the target's values that make class 1; all others make class 0
  na_values: {}  # further values that mean missing, by column, as in data.na_values.chol=[0]
  test_path: null  # separate test rows, in the same form as path
  delimiter: null  # comma, semicolon, tab, pipe, space or any one character; null detects it
  decimal: null  # the decimal mark, point or comma; null detects it
  thousands: null  # the mark between thousands, point or comma; the other is then the decimal mark
  encoding: null  # the encoding of a file that isn't Unicode; null takes cp1252, with a warning
  header_line: null  # the line with the columns' names, counting from 1; null detects it
  sheet: null  # the sheet of a workbook to read
  date_format: null  # how dates are written, for formulas, conditions and split=last:COLUMN, such as %d/%m/%Y
