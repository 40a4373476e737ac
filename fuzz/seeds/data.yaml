# Relative to this file
path: .
train: images
val: [train.txt]
nc: 2
names:
  0: cat
  1: café table
