//! Code gets names if it is generated at run time, or if its file goes away.
