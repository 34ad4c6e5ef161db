//! Loads the programs, and attaches them through pinned links, which outlive the daemon.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aya::maps::{HashMap, MapData};
use aya::programs::links::FdLink;
use aya::programs::{CgroupAttachMode, Program, ProgramError};
use aya::{Ebpf, EbpfLoader, Pod};
use nix::mount::{MsFlags, mount};
use nix::sys::statfs::{BPF_FS_MAGIC, CGROUP2_SUPER_MAGIC, FsType, statfs};

use crate::{Backends, Error, Surroundings};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/sockets.o"));
const PIN_FOLDER: &str = "proxy-rs";
const LASTING_MAPS: [&str; 2] = ["seats_v1", "detours_v1"];
const MAPS: [&str; 4] = ["frontends", "backends", "node_addresses", "pod_namespaces"];
/// In the order of attaching: no connection may be redirected before its peer's name can be put right.
const PROGRAMS: [&str; 5] = [
    "release",
    "getpeername4",
    "getpeername6",
    "connect4",
    "connect6",
];

type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Clone, Debug)]
pub struct Options {
    /// Where the node's cgroups are mounted, of either version.
    pub cgroup_root: PathBuf,
    /// Where the BPF file system is mounted.
    pub bpffs: PathBuf,
    pub max_backends: u32,
}

impl Options {
    pub fn max_frontends(&self) -> u32 {
        self.max_backends.div_ceil(2)
    }
}

pub struct Loaded {
    pub programs: Programs,
    pub backends: Backends,
    pub surroundings: Surroundings,
}

/// Programs that the kernel has accepted, and that see no traffic yet.
pub struct Programs {
    object: Ebpf,
    cgroup: File,
    pins: PathBuf,
}

pub fn load(options: &Options) -> Result<Loaded, Error> {
    let cgroup = check_node(options)?;
    if !is(&options.bpffs, BPF_FS_MAGIC) {
        return Err(Error::NoBpfFileSystem(options.bpffs.clone()));
    }
    let pins = options.bpffs.join(PIN_FOLDER);
    fs::create_dir_all(&pins).map_err(at(&pins))?;
    let object = load_object(options, Some(&pins))?;
    let [frontends, backends, addresses, namespaces] = MAPS;
    let mut programs = Programs {
        object,
        cgroup: File::open(&cgroup).map_err(at(&cgroup))?,
        pins,
    };
    Ok(Loaded {
        backends: Backends::new(programs.take(frontends)?, programs.take(backends)?),
        surroundings: Surroundings {
            addresses: programs.take(addresses)?,
            namespaces: programs.take(namespaces)?,
        },
        programs,
    })
}

/// Whether the kernel takes the programs. They are neither attached nor pinned.
pub fn probe(options: &Options) -> Result<(), Error> {
    check_node(options)?;
    load_object(options, None).map(drop)
}

fn load_object(options: &Options, pins: Option<&Path>) -> Result<Ebpf, Error> {
    let namespace = Path::new("/proc/self/ns/net");
    let namespace = fs::metadata(namespace).map_err(at(namespace))?.ino() as u32;
    let mut loader = EbpfLoader::new();
    loader
        .override_global("node_namespace", &namespace, true)
        .map_max_entries("frontends", options.max_frontends())
        .map_max_entries("backends", options.max_backends);
    if let Some(pins) = pins {
        for name in LASTING_MAPS {
            loader.map_pin_path(name, pins.join(name));
        }
    }
    let mut object = loader
        .load(OBJECT)
        .map_err(|error| refused("create the eBPF maps", error.into()))?;
    for name in PROGRAMS {
        let loaded = program(&mut object, name).and_then(|program| Ok(load_program(program)?));
        loaded.map_err(|error| refused(&format!("load the eBPF program {name}"), error))?;
    }
    Ok(object)
}

/// The programs whose pin has gone, and with it their attachment.
pub fn missing_links(bpffs: &Path) -> impl Iterator<Item = &'static str> {
    PROGRAMS
        .into_iter()
        .filter(|name| !bpffs.join(PIN_FOLDER).join(name).exists())
}

/// Detaches the programs and frees their maps.
pub fn remove(bpffs: &Path) -> Result<(), Error> {
    let pins = bpffs.join(PIN_FOLDER);
    unless_absent(fs::remove_dir_all(&pins)).map_err(at(&pins))
}

/// Mounts a BPF file system, unless there is one.
pub fn mount_bpffs(path: &Path) -> Result<(), Error> {
    if is(path, BPF_FS_MAGIC) {
        return Ok(());
    }
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some("bpf"), path, Some("bpf"), flags, Some("mode=700"))
        .map_err(io::Error::from)
        .map_err(at(path))
}

fn is(path: &Path, kind: FsType) -> bool {
    statfs(path).is_ok_and(|found| found.filesystem_type() == kind)
}

/// Gives the root of the cgroup v2 tree.
fn check_node(options: &Options) -> Result<PathBuf, Error> {
    if !Path::new("/sys/kernel/btf/vmlinux").exists() {
        return Err(Error::NoTypeInformation);
    }
    let root = &options.cgroup_root;
    let tree = [root.clone(), root.join("unified")]
        .into_iter()
        .find(|path| is(path, CGROUP2_SUPER_MAGIC));
    tree.ok_or_else(|| Error::NoCgroup(root.clone()))
}

impl Programs {
    /// Puts each program in the place of its forerunner, in one step.
    pub fn attach(&mut self) -> Result<(), Error> {
        for name in PROGRAMS {
            self.attach_one(name)
                .map_err(|error| refused(&format!("attach the eBPF program {name}"), error))?;
        }
        Ok(())
    }

    fn attach_one(&mut self, name: &str) -> Result<(), Cause> {
        let pin = self.pins.join(name);
        let program = program(&mut self.object, name)?;
        match update_link(&pin, program.fd()?.as_fd()) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            // The link's cgroup has gone.
            Err(error) if error.raw_os_error() == Some(libc::ENOLINK) => fs::remove_file(&pin)?,
            outcome => return Ok(outcome?),
        }
        // A link always lives beside other people's programs, and takes no flag to say so.
        let (cgroup, mode) = (&self.cgroup, CgroupAttachMode::Single);
        let link: FdLink = match program {
            Program::CgroupSock(one) => one
                .attach(cgroup, mode)
                .and_then(|id| one.take_link(id))?
                .try_into()?,
            Program::CgroupSockAddr(one) => one
                .attach(cgroup, mode)
                .and_then(|id| one.take_link(id))?
                .try_into()?,
            _ => return Err(ProgramError::UnexpectedProgramType.into()),
        };
        link.pin(pin)?;
        Ok(())
    }

    /// Also pins the map, for those who want to look into it.
    fn take<K: Pod, V: Pod>(&mut self, name: &str) -> Result<HashMap<MapData, K, V>, Error> {
        let describe = |error| refused(&format!("pin the eBPF map {name}"), error);
        let map = self
            .object
            .take_map(name)
            .ok_or_else(|| describe("it is not in the object".into()))?;
        let pin = self.pins.join(name);
        unless_absent(fs::remove_file(&pin)).map_err(at(&pin))?;
        map.pin(pin).map_err(|error| describe(error.into()))?;
        Ok(map.try_into()?)
    }
}

fn program<'a>(object: &'a mut Ebpf, name: &str) -> Result<&'a mut Program, Cause> {
    Ok(object.program_mut(name).ok_or("it is not in the object")?)
}

fn load_program(program: &mut Program) -> Result<(), ProgramError> {
    match program {
        Program::CgroupSock(program) => program.load(),
        Program::CgroupSockAddr(program) => program.load(),
        _ => Err(ProgramError::UnexpectedProgramType),
    }
}

#[expect(unsafe_code, reason = "aya cannot update a cgroup link")]
fn update_link(pin: &Path, program: BorrowedFd<'_>) -> io::Result<()> {
    const BPF_OBJ_GET: libc::c_int = 7;
    const BPF_LINK_UPDATE: libc::c_int = 29;
    fn bpf<T>(command: libc::c_int, attributes: &T) -> io::Result<i32> {
        // SAFETY: both commands only read their attributes, and the kernel takes the fields left out as zero.
        let result = unsafe {
            libc::syscall(
                libc::SYS_bpf,
                command,
                std::ptr::from_ref(attributes),
                size_of::<T>(),
            )
        };
        if result < 0 {
            Err(io::Error::last_os_error())
        } else {
            Ok(result as i32)
        }
    }
    let path = CString::new(pin.as_os_str().as_bytes())?;
    let link = bpf(BPF_OBJ_GET, &(path.as_ptr() as u64))?;
    // SAFETY: the kernel has just made this descriptor, and nothing else holds it.
    let link = unsafe { OwnedFd::from_raw_fd(link) };
    bpf(BPF_LINK_UPDATE, &[link.as_raw_fd(), program.as_raw_fd()]).map(drop)
}

fn unless_absent(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| {
        if error.kind() == ErrorKind::NotFound {
            Ok(())
        } else {
            Err(error)
        }
    })
}

fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |source| Error::File {
        path: path.to_owned(),
        source,
    }
}

fn refused(action: &str, source: Cause) -> Error {
    Error::Kernel {
        action: action.to_owned(),
        source,
    }
}
