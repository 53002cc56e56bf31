"""`gpu-pca bench`: the same fit by gpu-pca and by other libraries, for time, memory and error."""
