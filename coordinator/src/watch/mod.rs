//! The dashboard and `/metrics`.
//!
//! All that is shown of a run comes from its folder, and is read only when someone asks. So a step pays nothing for
//! it, the history is there after a restart, and a run of this process is shown by the same code as any other.

mod assets;
mod curves;
mod fleet;
mod folders;
mod followed;
mod prometheus;
mod routes;
mod story;

use std::path::Path;

pub(crate) use self::fleet::Fleet;
pub use self::folders::{RunFolders, dashboard};
use self::followed::Followed;
use crate::site::Pages;

/// The most workers that are listed, on the page or in `/metrics`.
const MOST_WORKERS: usize = 1024;

/// The pages of a coordinator, with the folder of its run if it has one.
pub(crate) fn pages(fleet: Fleet, dir: Option<&Path>) -> Pages {
    let runs = dir.map(|dir| Followed::new(folders::name_of(dir), dir));
    Pages { public: assets::routes(), private: routes::routes(Some(fleet), runs.into_iter().collect()) }
}
