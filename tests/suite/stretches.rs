//! Stretches of a window, and the moments at which a window changes.
