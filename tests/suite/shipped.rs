//! Programs get names as they are shipped: stripped, or with their symbols somewhere else.
