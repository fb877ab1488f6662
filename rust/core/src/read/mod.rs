//! From files to events. Nothing here changes a file.

pub mod cursor;
pub mod end;
pub mod journals;
pub mod root;
pub mod segment;
pub mod survey;
pub mod view;
pub mod window;
