"""Random forests, KMeans and nearest neighbours: cuML on GPUs, and scikit-learn without them."""
