//! The guests are the machines that the other tests take them for.
