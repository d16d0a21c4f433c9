//! Every view of a window gives the right figure, or none.
