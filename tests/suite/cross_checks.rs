//! A window's figures agree with each other, or it says where they do not.
