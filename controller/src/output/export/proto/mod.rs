//! The parts of other tools' protocol buffers that we write.

macro_rules! messages {
    ($($name:ident { $($field:ident: $type:ty = $tag:literal $($kind:ident)+,)* })*) => {$(
        #[derive(Clone, prost::Message)]
        pub struct $name { $(#[prost($($kind),+, tag = $tag)] pub $field: $type,)* }
    )*};
}

pub mod profile;
pub mod trace;
