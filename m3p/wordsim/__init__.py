"""Kiela and Bottou's experiment (EMNLP 2014): do images make word vectors agree better with people's ratings?"""
