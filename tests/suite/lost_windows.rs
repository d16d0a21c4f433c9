//! No window is lost, whatever fails around it.
