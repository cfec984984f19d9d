train: train.txt
val: val.txt
names:
  0: red
