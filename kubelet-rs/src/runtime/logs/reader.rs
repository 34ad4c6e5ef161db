//! Reads a log as a stream. Nothing is read ahead, so a slow client holds only one chunk in memory.

use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::time::Duration;

use component::blocking;
use futures::Stream;
use futures::future::BoxFuture;

use super::decoder::{Decoder, LogOptions};
use super::files::LogFile;
use super::tail;
use crate::file_watch::Subscription;

const CHUNK_SIZE: usize = 64 << 10;

/// After a rotation the runtime may still write to the old file. A follower moves on to the new file only when the
/// old one has been unchanged for this long.
const ROTATION_QUIET_PERIOD: Duration = Duration::from_secs(1);

/// What `kubectl logs --follow` waits on at the end of the log.
pub(crate) struct FollowSignals {
    pub(crate) file_changes: Subscription,
    /// Resolves when the container has stopped.
    pub(crate) container_stopped: BoxFuture<'static, ()>,
}

pub(crate) async fn read(
    log: PathBuf,
    options: LogOptions,
    follow: Option<FollowSignals>,
) -> io::Result<impl Stream<Item = io::Result<Vec<u8>>>> {
    let open = move || -> io::Result<StreamState> {
        if let Some(follow) = &follow {
            follow.file_changes.watch_parent(&log)?;
        }
        let cursor = Cursor::open(log, options, follow.is_some())?;
        Ok((cursor, follow))
    };
    Ok(futures::stream::try_unfold(
        blocking(open).await?,
        next_chunk,
    ))
}

type StreamState = (Cursor, Option<FollowSignals>);

async fn next_chunk(
    (mut cursor, mut follow): StreamState,
) -> io::Result<Option<(Vec<u8>, StreamState)>> {
    loop {
        // The cursor moves to the blocking thread and back.
        let step;
        (step, cursor) = blocking(move || (cursor.step(), cursor)).await;
        match (step?, &mut follow) {
            (Step::Output(bytes), _) if bytes.is_empty() => {}
            (Step::Output(bytes), _) => return Ok(Some((bytes, (cursor, follow)))),
            (Step::AwaitQuiet(delay), _) => tokio::time::sleep(delay).await,
            (Step::LimitReached, _) | (Step::EndOfLog, None) => return Ok(None),
            (
                Step::EndOfLog,
                Some(FollowSignals {
                    file_changes,
                    container_stopped,
                }),
            ) => tokio::select! {
                () = file_changes.changed() => {}
                // Read to the end once more, for the container's last output.
                () = container_stopped => follow = None,
            },
        }
    }
}

enum Step {
    Output(Vec<u8>),
    /// There is a newer file, but this one may still grow. Try again after the delay.
    AwaitQuiet(Duration),
    EndOfLog,
    LimitReached,
}

/// A position in a container log. Its methods block.
struct Cursor {
    log: PathBuf,
    file: LogFile,
    decoder: Decoder,
    follows_rotations: bool,
    /// Whether the quiet period has passed. If the next read then finds nothing, the file is complete.
    was_quiet: bool,
}

impl Cursor {
    fn open(log: PathBuf, options: LogOptions, follows_rotations: bool) -> io::Result<Self> {
        let mut file = LogFile::open_newest(&log)?;
        if let Some(lines) = options.tail_lines {
            file.seek(SeekFrom::Start(tail::start_of_last_lines(&file, lines)?))?;
        }
        Ok(Self {
            log,
            file: LogFile::Plain(file),
            decoder: Decoder::new(options),
            follows_rotations,
            was_quiet: false,
        })
    }

    fn step(&mut self) -> io::Result<Step> {
        if self.decoder.has_reached_limit() {
            return Ok(Step::LimitReached);
        }
        let mut chunk = vec![0; CHUNK_SIZE];
        let length = self.file.read(&mut chunk)?;
        let was_quiet = std::mem::take(&mut self.was_quiet);
        if length > 0 {
            return Ok(Step::Output(self.decoder.decode(&chunk[..length])));
        }
        let next = if self.follows_rotations {
            self.file.open_next(&self.log)?
        } else {
            None
        };
        match next {
            None => Ok(Step::EndOfLog),
            Some(next) if was_quiet => {
                self.file = next;
                Ok(Step::Output(Vec::new()))
            }
            Some(_) => {
                self.was_quiet = true;
                Ok(Step::AwaitQuiet(ROTATION_QUIET_PERIOD.saturating_sub(
                    self.file.changed_at()?.elapsed().unwrap_or_default(),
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
    use crate::runtime::logs::rotation::rotate_file;

    #[tokio::test]
    async fn a_slow_follower_gets_every_line_of_files_that_were_compressed_meanwhile() {
        let directory = tempfile::tempdir().unwrap();
        let log = directory.path().join("0.log");
        let write = |number: u64| {
            let mut file = File::create(&log).unwrap();
            writeln!(file, "T stdout F {number}").unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(number))
                .unwrap();
        };
        write(1);
        let (stop, container_stopped) = tokio::sync::oneshot::channel::<()>();
        let follow = FollowSignals {
            file_changes: FileWatcher::start(&component::Tasks::on_this_runtime())
                .unwrap()
                .subscribe(),
            container_stopped: async { container_stopped.await.unwrap_or_default() }.boxed(),
        };
        let mut lines = read(log.clone(), LogOptions::default(), Some(follow))
            .await
            .unwrap()
            .boxed();
        assert_eq!(lines.try_next().await.unwrap().unwrap(), b"1\n");
        for number in 2..=5 {
            rotate_file(
                &log,
                &log.with_added_extension(format!("2026010{number}-000000")),
                4,
            )
            .unwrap();
            write(number);
        }
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 4);
        drop(stop);
        assert_eq!(lines.try_concat().await.unwrap(), b"2\n3\n4\n5\n");
    }
}
