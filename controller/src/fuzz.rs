//! The entry points of the controller's fuzz targets.
