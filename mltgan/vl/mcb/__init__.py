"""The models of multimodal compact bilinear pooling (MCB, Fukui et al. 2016)."""
