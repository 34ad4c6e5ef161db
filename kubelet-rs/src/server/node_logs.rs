//! `/logs/`, which shows the node's log folder and nothing outside it.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use axum::body::Body;
use axum::extract;
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse, Response};
use rustix::fs::{Mode, OFlags};
use tokio_util::io::ReaderStream;

use super::Failure;

const LOG_FOLDER: &str = "/var/log";

pub(super) async fn serve(path: Option<extract::Path<String>>) -> Result<Response, Failure> {
    let path = path.map(|path| path.0).unwrap_or_default();
    let shown = tokio::task::spawn_blocking(move || show(Path::new(LOG_FOLDER), &path)).await;
    shown
        .map_err(Failure::internal)?
        .map_err(|error| match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => {
                Failure::not_found("404 page not found")
            }
            io::ErrorKind::PermissionDenied => Failure::new(StatusCode::FORBIDDEN, error),
            _ => Failure::internal(error),
        })
}

/// Links are followed, as those in `containers/` must be, and then the kernel is asked where they led. A pod that
/// mounts this folder cannot swap a link in between, since the same descriptor is what is read.
fn show(folder: &Path, path: &str) -> io::Result<Response> {
    let place = rustix::fs::open(
        folder.join(path),
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    let held = format!("/proc/self/fd/{}", place.as_raw_fd());
    if !fs::read_link(&held)?.starts_with(folder.canonicalize()?) {
        return Err(io::ErrorKind::NotFound.into());
    }
    let kind = fs::metadata(&held)?.file_type();
    if kind.is_dir() {
        return Ok(Html(listing(Path::new(&held))?).into_response());
    } else if !kind.is_file() {
        return Err(io::Error::new(
            io::ErrorKind::PermissionDenied,
            "not a regular file",
        ));
    }
    let content =
        ReaderStream::with_capacity(tokio::fs::File::from_std(File::open(&held)?), 64 << 10);
    let headers = [
        (header::CONTENT_TYPE, "text/plain; charset=utf-8"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    Ok((headers, Body::from_stream(content)).into_response())
}

fn listing(folder: &Path) -> io::Result<String> {
    let mut links = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let slash = if entry.file_type()?.is_dir() { "/" } else { "" };
        let target = url::form_urlencoded::byte_serialize(name.as_bytes())
            .collect::<String>()
            .replace('+', "%20");
        let text = name
            .replace('&', "&amp;")
            .replace('<', "&lt;")
            .replace('>', "&gt;");
        links.push(format!("<a href=\"{target}{slash}\">{text}{slash}</a>\n"));
    }
    links.sort();
    Ok(format!(
        "<!doctype html>\n<pre>\n{}</pre>\n",
        links.concat()
    ))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[tokio::test]
    async fn links_are_followed_only_within_the_folder() {
        let root = tempfile::tempdir().unwrap();
        let (folder, beside) = (root.path().join("log"), root.path().join("log-not"));
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("a.log"), "").unwrap();
        fs::write(&beside, "").unwrap();
        symlink(folder.join("a.log"), folder.join("inside")).unwrap();
        symlink(&beside, folder.join("outside")).unwrap();
        for path in ["", "a.log", "inside"] {
            assert!(show(&folder, path).is_ok(), "{path}");
        }
        for path in ["outside", "..", "../log-not", beside.to_str().unwrap()] {
            assert_eq!(
                show(&folder, path).unwrap_err().kind(),
                io::ErrorKind::NotFound,
                "{path}"
            );
        }
    }
}
