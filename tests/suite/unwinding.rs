//! Stacks are whole through code that has no ordinary unwind rules, and say so where they are not.
