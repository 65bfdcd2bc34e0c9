"""Files that give images their labels: CSV, plain lists, JSON and CVAT's XML.

Each format's parser makes a `Table`, and `reading` turns any table into entries.
"""
