//! The migration from the first release, which kept most sockets' Service addresses in an array of "seats".
//!
//! User space cannot move them to socket storage, since it has no descriptors of those sockets. So `getpeername` still
//! reads the array, nothing takes a seat any more, and that release's own program stays attached to free each seat
//! when its socket closes. Both go once no seat is taken.

use std::fs;
use std::path::Path;

use aya::maps::{Array, Map, MapData};

use crate::Error;
use crate::programs::{PIN_FOLDER, at, unless_absent};

pub(crate) const MAP: &str = "seats_v1";
/// The link of the `sock_release` program.
const LINK: &str = "release";

/// `struct seat`. Its first word is the cookie of the socket that has it, or zero.
type Seat = [u64; 7];

/// Unpins the first release's array and link, unless a socket still needs them.
///
/// Call this only once our programs have replaced that release's, which would go on taking seats.
pub fn retire_seats(bpffs: &Path) -> Result<(), Error> {
    let pins = bpffs.join(PIN_FOLDER);
    let map = pins.join(MAP);
    if map.exists() && any_is_taken(&map)? {
        return Ok(());
    }
    for pin in [pins.join(LINK), map] {
        unless_absent(fs::remove_file(&pin)).map_err(at(&pin))?;
    }
    Ok(())
}

fn any_is_taken(pin: &Path) -> Result<bool, Error> {
    let seats: Array<_, Seat> = Map::Array(MapData::from_pin(pin)?).try_into()?;
    for seat in seats.iter() {
        let [cookie, ..] = seat?;
        if cookie != 0 {
            return Ok(true);
        }
    }
    Ok(false)
}
