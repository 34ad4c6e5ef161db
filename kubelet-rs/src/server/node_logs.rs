//! `/logs/`, which serves the node's log directory and nothing outside it.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse, Response};
use rustix::fs::{Mode, OFlags};
use tokio_util::io::ReaderStream;

use super::request::HttpError;

pub(super) const NODE_LOG_DIRECTORY: &str = "/var/log";
const READ_BUFFER_BYTES: usize = 64 << 10;

/// `path` is relative to the log directory.
pub(super) async fn serve_file(path: &str) -> Result<Response, HttpError> {
    let path = path.to_owned();
    component::blocking(move || open_response(Path::new(NODE_LOG_DIRECTORY), &path))
        .await
        .map_err(|error| match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => {
                HttpError::not_found("404 page not found")
            }
            io::ErrorKind::PermissionDenied => HttpError::new(StatusCode::FORBIDDEN, error),
            _ => HttpError::internal(error),
        })
}

/// Symlinks must be followed for `containers/`, so the path is opened first and `/proc` then tells where it led. The
/// same descriptor is used for reading, so a pod that mounts this directory cannot swap a symlink after the check.
fn open_response(directory: &Path, path: &str) -> io::Result<Response> {
    let descriptor = rustix::fs::open(
        directory.join(path),
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    let descriptor_path = format!("/proc/self/fd/{}", descriptor.as_raw_fd());
    if !fs::read_link(&descriptor_path)?.starts_with(directory.canonicalize()?) {
        return Err(io::ErrorKind::NotFound.into());
    }
    let kind = fs::metadata(&descriptor_path)?.file_type();
    if kind.is_dir() {
        return Ok(Html(directory_listing(Path::new(&descriptor_path))?).into_response());
    } else if !kind.is_file() {
        return Err(io::Error::new(
            io::ErrorKind::PermissionDenied,
            "not a regular file",
        ));
    }
    let content = ReaderStream::with_capacity(
        tokio::fs::File::from_std(File::open(&descriptor_path)?),
        READ_BUFFER_BYTES,
    );
    Ok(plain_text(Body::from_stream(content)))
}

pub(super) fn plain_text(body: Body) -> Response {
    let headers = [
        (header::CONTENT_TYPE, "text/plain; charset=utf-8"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (headers, body).into_response()
}

fn directory_listing(directory: &Path) -> io::Result<String> {
    let mut links = Vec::new();
    for entry in fs::read_dir(directory)? {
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
    async fn symlinks_are_followed_only_within_the_directory() {
        let root = tempfile::tempdir().unwrap();
        let directory = root.path().join("log");
        let sibling = root.path().join("log-not");
        fs::create_dir(&directory).unwrap();
        fs::write(directory.join("a.log"), "").unwrap();
        fs::write(&sibling, "").unwrap();
        symlink(directory.join("a.log"), directory.join("inside")).unwrap();
        symlink(&sibling, directory.join("outside")).unwrap();
        for path in ["", "a.log", "inside"] {
            assert!(open_response(&directory, path).is_ok(), "{path}");
        }
        for path in ["outside", "..", "../log-not", sibling.to_str().unwrap()] {
            assert_eq!(
                open_response(&directory, path).unwrap_err().kind(),
                io::ErrorKind::NotFound,
                "{path}"
            );
        }
    }
}
