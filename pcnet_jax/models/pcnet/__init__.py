"""PCNet as published: PCC blocks, reverse prototype distillation, fusion and a decoder, on a frozen ResNet."""
