"""Random forests, KMeans and nearest neighbours: cuML on cards, and scikit-learn without them."""
