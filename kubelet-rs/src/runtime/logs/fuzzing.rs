//! Checks that the decoder's output does not depend on chunk boundaries, and never exceeds `limitBytes`.

use super::LogStream;
use super::decoder::{Decoder, LogOptions};

pub(crate) fn check(log: &[u8]) {
    let since = "2026-01-01T00:00:02Z".parse().ok();
    let filtered = LogOptions {
        since,
        stream: Some(LogStream::Stderr),
        limit_bytes: Some(40),
        ..LogOptions::default()
    };
    for options in [
        LogOptions {
            timestamps: true,
            ..LogOptions::default()
        },
        filtered,
    ] {
        let [whole, in_chunks] = [usize::MAX, 1 + log.len() % 7].map(|size| {
            let mut decoder = Decoder::new(options.clone());
            log.chunks(size)
                .flat_map(|chunk| decoder.decode(chunk))
                .collect::<Vec<_>>()
        });
        assert_eq!(whole, in_chunks);
        assert!(
            options
                .limit_bytes
                .is_none_or(|limit| whole.len() as u64 <= limit)
        );
    }
}
