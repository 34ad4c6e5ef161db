//! Black-box tests of the Service proxy, with real packets.
//!
//! `cluster` uses the shared nodes. The others bring nodes of their own, so that one run covers every mode.

/// Generates one test per proxy mode for each function, which takes the [`support::ProxyMode`].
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
                super::$test(crate::support::ProxyMode::$mode);
            })+
        }
    };
}

mod cluster;
mod coexistence;
mod configuration;
mod helm;
mod mode_switch;
mod outages;
mod rollback;
mod socket_balancing;
mod startup;
mod support;
mod traffic;
mod transactions;
