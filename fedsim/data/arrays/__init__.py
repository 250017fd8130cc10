"""Reading arrays: npz, LIBSVM, LEAF, images and a user's own data sets."""
