"""Files, folders and data sets as passages and questions.

`passages` and `questions` are the ways in. Both read `records`, which come from `tables` or from `documents`. `folders`
chooses between those for each file, `account` says what was left out, and `splitting` cuts documents into passages.
"""
