"""gapminder.csv: Gapminder Foundation (CC BY); excerpt by Jennifer Bryan (CC0)."""
