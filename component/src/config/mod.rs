//! Flags and configuration files. Each daemon describes its settings in a [`Table`], which gives it its command line,
//! and [`Layers`] merges its files and flags by that table.

mod arguments;
mod error;
mod layers;
mod shown;
mod table;
#[cfg(test)]
mod tests;
mod value_type;

pub use arguments::boolean_flag;
pub use error::{Error, Origin};
pub use layers::{Layers, UnusedField};
pub use table::{Precedence, Setting, Support, Table, TypeCheck, parse_settings};
pub use value_type::{ValueError, ValueType};
