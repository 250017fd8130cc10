# Life expectancy in 142 countries, 1952-2007 (Gapminder Foundation, CC BY); built in
defaults:
  - csv
  - _self_

_target_: fedsim.data.tables.reader.Gapminder
path: null  # stays null: the file is in the package
client: country  # or continent
target: lifeExp  # the column to predict
features: [year]  # there are also continent, pop and gdpPercap
