//! Reports and exports show script frames, and the marks on stacks.
