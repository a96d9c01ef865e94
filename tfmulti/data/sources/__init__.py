"""What `tfmulti.dataset` reads: arrays, images, TFRecord files and other datasets."""
