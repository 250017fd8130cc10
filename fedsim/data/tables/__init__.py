"""Reading tables: text files, workbooks, parquet, and statistics programs' files."""
