# Your own table (CSV, TSV, xlsx, parquet): one file with a client column, or a file for each client
defaults:
  - _common
  - _self_

_target_: fedsim.data.tables.reader.Csv
path: ???  # a file, or a folder or glob with a file for each client
client: null  # the column that says whose row it is
target: ???  # the column to predict
formula: null  # a formula such as y ~ age * sex, in place of target and features
where: null  # a condition that rows must meet, as in 'data.where=age >= 40 & late == 1'
weights: null  # a column of weights, or the folder of a logistic fit of the treatment, for inverse-probability weights
person: null  # the column that says which rows are one person's, by which a regression's errors are clustered
features: null  # the columns to predict from; null takes all the others
exclude: []  # columns to leave out
categorical: []  # columns whose numbers are codes
as_written: []  # columns whose categories stay as written, so that 038.1 is not 38.1 and NA is a level
level_order: stored  # stored keeps a file's factors, with their order of levels; sorted goes by value or spelling
columns: null  # the columns' names, for a file with no header
task: auto  # auto, regression or classification
positive: null  # the target's values that make class 1; all others make class 0
na_values: {}  # further values that mean missing, by column, as in data.na_values.chol=[0]
missing: impute  # what to do about missing cells: impute, drop or error
test_path: null  # separate test rows, in the same form as path

# These settle what a file leaves open.
delimiter: null  # comma, semicolon, tab, pipe, space or any one character; null detects it
decimal: null  # the decimal mark, point or comma; null detects it
thousands: null  # the mark between thousands, point or comma; the other is then the decimal mark
encoding: null  # the encoding of a file that isn't Unicode; null takes cp1252, with a warning
header_line: null  # the line with the columns' names, counting from 1; null detects it
sheet: null  # the sheet of a workbook to read
date_format: null  # how dates are written, for formulas, conditions and split=last:COLUMN, such as %d/%m/%Y
