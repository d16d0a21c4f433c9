//! Exports that go on as the agents write.
