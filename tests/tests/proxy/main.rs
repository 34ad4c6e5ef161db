//! Black-box tests of the Service proxy, with real packets.
//!
//! `cluster` uses the shared nodes. The others bring nodes of their own, so that one run covers every mode.

/// Makes a test in each mode of each function, which takes the [`support::Mode`].
macro_rules! in_every_mode {
    ($($test:ident),+ $(,)?) => {
        in_every_mode!(@mode ebpf Ebpf $($test)+);
        in_every_mode!(@mode iptables Iptables $($test)+);
        in_every_mode!(@mode nftables Nftables $($test)+);
    };
    (@mode $module:ident $mode:ident $($test:ident)+) => {
        mod $module {
            $(#[test]
            fn $test() {
                super::$test(crate::support::Mode::$mode);
            })+
        }
    };
}

mod cluster;
mod helm;
mod neighbours;
mod outages;
mod settings;
mod socket_path;
mod support;
mod switches;
mod traffic;
mod transactions;
