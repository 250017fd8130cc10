# Your own table (CSV, TSV, xlsx, parquet): one file with a client column, or a file a client
defaults:
  - _common
  - _self_

_target_: fedsim.data.readers.table.Csv
path: ???  # a file; or a folder or glob, with a file a client
client: null  # the column that says whose row it is
target: ???  # the column to predict
formula: null  # in place of target and features, as in y ~ age * sex; see docs/formulas.md
features: null  # null takes all the other columns
exclude: []  # columns to leave out
categorical: []  # columns whose numbers are codes
as_written: []  # categories to keep as they are written: 038.1 is not 38.1, and NA is a level
columns: null  # the names, for files with no header
task: auto  # auto, regression or classification
positive: null  # the target's values that make class 1; all others make class 0
na_values: {}  # more values that mean missing, by column: data.na_values.chol=[0]
missing: impute  # impute, drop or error
test_path: null  # test rows, in the same form as path

# These settle what a file leaves open; null detects it.
delimiter: null  # comma, semicolon, tab, pipe, space, or any one character
decimal: null  # point or comma
thousands: null  # point or comma; the other is then the decimal mark
encoding: null  # of text that isn't Unicode; null takes cp1252, with a warning
header_line: null  # the line with the names, counting from 1
sheet: null  # of a workbook
date_format: null  # for split=last:COLUMN, such as %d/%m/%Y
