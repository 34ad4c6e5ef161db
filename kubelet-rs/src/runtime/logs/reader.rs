//! Reads a log as a stream. Nothing is read ahead, so a slow client costs one chunk.

use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::time::Duration;

use futures::Stream;
use futures::future::BoxFuture;

use super::decoder::{Decoder, Selection};
use super::files::Part;
use super::{blocking, tail};
use crate::file_watch::Subscription;

const CHUNK: usize = 64 << 10;

/// The runtime opens the new file before it has written the last of the old one, so that must first be quiet this long.
const QUIET: Duration = Duration::from_secs(1);

pub(crate) struct Follow {
    pub(crate) changes: Subscription,
    /// Resolves when the container has stopped.
    pub(crate) stopped: BoxFuture<'static, ()>,
}

pub(crate) async fn read(
    log: PathBuf,
    selection: Selection,
    follow: Option<Follow>,
) -> io::Result<impl Stream<Item = io::Result<Vec<u8>>>> {
    if let Some(follow) = &follow {
        follow.changes.watch_beside(&log)?;
    }
    let follows = follow.is_some();
    let cursor = blocking(move || Cursor::open(log, selection, follows)).await?;
    Ok(futures::stream::try_unfold((cursor, follow), next_chunk))
}

type State = (Cursor, Option<Follow>);

async fn next_chunk((mut cursor, mut follow): State) -> io::Result<Option<(Vec<u8>, State)>> {
    loop {
        let step;
        (step, cursor) = blocking(move || Ok((cursor.step()?, cursor))).await?;
        match (step, &mut follow) {
            (Step::Output(bytes), _) if bytes.is_empty() => {}
            (Step::Output(bytes), _) => return Ok(Some((bytes, (cursor, follow)))),
            (Step::Settling(pause), _) => tokio::time::sleep(pause).await,
            (Step::Full, _) | (Step::CaughtUp, None) => return Ok(None),
            (Step::CaughtUp, Some(Follow { changes, stopped })) => tokio::select! {
                () = changes.changed() => {}
                // What it wrote last is still read, up to the next `CaughtUp`.
                () = stopped => follow = None,
            },
        }
    }
}

enum Step {
    Output(Vec<u8>),
    /// There is a newer file, but this one may yet grow.
    Settling(Duration),
    CaughtUp,
    Full,
}

struct Cursor {
    log: PathBuf,
    part: Part,
    decoder: Decoder,
    crosses_rotations: bool,
    /// Whether the part had been quiet before the last read, which was thus sure to see its end.
    is_settled: bool,
}

impl Cursor {
    fn open(log: PathBuf, selection: Selection, crosses_rotations: bool) -> io::Result<Self> {
        let mut file = Part::newest(&log)?;
        if let Some(lines) = selection.tail_lines {
            file.seek(SeekFrom::Start(tail::start_of_last(&file, lines)?))?;
        }
        Ok(Self {
            log,
            part: Part::Plain(file),
            decoder: Decoder::new(selection),
            crosses_rotations,
            is_settled: false,
        })
    }

    fn step(&mut self) -> io::Result<Step> {
        if self.decoder.is_full() {
            return Ok(Step::Full);
        }
        let mut chunk = vec![0; CHUNK];
        let length = self.part.read(&mut chunk)?;
        let was_settled = std::mem::take(&mut self.is_settled);
        if length > 0 {
            return Ok(Step::Output(self.decoder.decode(&chunk[..length])));
        }
        let next = if self.crosses_rotations {
            self.part.next(&self.log)?
        } else {
            None
        };
        match next {
            None => Ok(Step::CaughtUp),
            Some(next) if was_settled => {
                self.part = next;
                Ok(Step::Output(Vec::new()))
            }
            Some(_) => {
                self.is_settled = true;
                Ok(Step::Settling(QUIET.saturating_sub(
                    self.part.changed_at()?.elapsed().unwrap_or_default(),
                )))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::io::Write;
    use std::time::SystemTime;

    use futures::{FutureExt, StreamExt, TryStreamExt};

    use super::*;
    use crate::file_watch::FileWatcher;
    use crate::runtime::logs::rotation::set_aside;

    #[tokio::test]
    async fn a_slow_follower_gets_every_line_of_files_that_were_compressed_meanwhile() {
        let folder = tempfile::tempdir().unwrap();
        let log = folder.path().join("0.log");
        let write = |number: u64| {
            let mut file = File::create(&log).unwrap();
            writeln!(file, "T stdout F {number}").unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(number))
                .unwrap();
        };
        write(1);
        let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
        let follow = Follow {
            changes: FileWatcher::start(&component::Tasks::on_this_runtime())
                .unwrap()
                .subscribe(),
            stopped: stopped.map(drop).boxed(),
        };
        let mut lines = read(log.clone(), Selection::default(), Some(follow))
            .await
            .unwrap()
            .boxed();
        assert_eq!(lines.try_next().await.unwrap().unwrap(), b"1\n");
        for number in 2..=5 {
            set_aside(
                &log,
                &log.with_added_extension(format!("2026010{number}-000000")),
                4,
            )
            .unwrap();
            write(number);
        }
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 4);
        drop(stop);
        assert_eq!(lines.try_concat().await.unwrap(), b"2\n3\n4\n5\n");
    }
}
