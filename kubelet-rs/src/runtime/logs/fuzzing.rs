//! A log reads the same wherever the reads end, and never past its limit.

use super::decoder::{Decoder, Selection};

pub(crate) fn check(log: &[u8]) {
    let since = "2026-01-01T00:00:02Z".parse().ok();
    let choosy = Selection {
        since,
        stream: Some("stderr"),
        limit_bytes: Some(40),
        ..Selection::default()
    };
    for selection in [
        Selection {
            timestamps: true,
            ..Selection::default()
        },
        choosy,
    ] {
        let [whole, in_pieces] = [usize::MAX, 1 + log.len() % 7].map(|size| {
            let mut decoder = Decoder::new(selection.clone());
            log.chunks(size)
                .flat_map(|piece| decoder.decode(piece))
                .collect::<Vec<_>>()
        });
        assert_eq!(whole, in_pieces);
        assert!(
            selection
                .limit_bytes
                .is_none_or(|limit| whole.len() as u64 <= limit)
        );
    }
}
