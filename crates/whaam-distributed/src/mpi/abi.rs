//! MPI's binary interface: the functions that whaam calls, and the constants of `mpi.h`.
//!
//! Before version 5, the standard fixed only the source interface. A handle, such as a communicator
//! or a data type, is an `int` with a fixed value in MPICH's family, the address of a global in Open
//! MPI, and a pointer with a fixed value in MPI 5's ABI. So all here is generic over the handle type
//! `H`, and [`Family`] finds out which one a library has.

use std::ffi::{c_char, c_int, c_void};

use libloading::os::unix::Library;
use whaam_ir::{Error, Result, ensure, error};

/// The values of `mpi.h` that differ between the families.
pub(super) struct Constants<H> {
    /// `MPI_COMM_WORLD`
    pub world: H,
    /// `MPI_BYTE`
    pub byte: H,
    /// `MPI_FLOAT`
    pub float: H,
    /// `MPI_DOUBLE`
    pub double: H,
    /// `MPI_SUM`
    pub sum: H,
    /// The pointer `MPI_IN_PLACE`
    pub in_place: usize,
    /// The pointer `MPI_STATUS_IGNORE`
    pub ignore_status: usize,
    /// `MPI_THREAD_SERIALIZED`: any thread may call MPI, but only one at a time.
    pub thread_serialized: c_int,
}

/// A family of MPI libraries that share a binary interface.
pub(super) enum Family {
    Mpich(Constants<c_int>),
    OpenMpi(Constants<usize>),
    /// MPI 5's ABI, which a library of any maker has under the name `libmpi_abi`.
    Standard(Constants<usize>),
}

/// MPICH's ABI initiative keeps these values the same across its family.
const MPICH_CONSTANTS: Constants<c_int> = Constants {
    world: 0x4400_0000,
    byte: 0x4c00_010d,
    float: 0x4c00_040a,
    double: 0x4c00_080b,
    sum: 0x5800_0003,
    in_place: usize::MAX,
    ignore_status: 1,
    thread_serialized: 2,
};

/// The major version of the standard ABI that has [`STANDARD_CONSTANTS`].
const STANDARD_VERSION: c_int = 1;

const STANDARD_CONSTANTS: Constants<usize> = Constants {
    world: 0x101,
    byte: 0x247,
    float: 0x210,
    double: 0x214,
    sum: 0x21,
    in_place: 1,
    ignore_status: 0,
    thread_serialized: 2048,
};

/// What the members of MPICH's family call themselves.
const MPICH_FAMILY: [&str; 3] = ["MPICH", "Intel(R) MPI", "MVAPICH"];

const ADVICE: &str = "Set WHAAM_MPI_LIBRARY to the path of another";

impl Family {
    /// Fails for a library of no known family, which would crash on the wrong constants.
    pub fn of(library: &Library) -> Result<Self> {
        // This comes first, since such a library still calls itself by its maker's name.
        if let Some(version) = standard_version_of(library) {
            ensure!(
                version == STANDARD_VERSION,
                Unsupported,
                "the MPI library has version {version} of the standard ABI, and whaam knows \
                 {STANDARD_VERSION}. {ADVICE}"
            );
            return Ok(Self::Standard(STANDARD_CONSTANTS));
        }

        if let Ok(world) = address_of(library, "ompi_mpi_comm_world") {
            return Ok(Self::OpenMpi(Constants {
                world,
                byte: address_of(library, "ompi_mpi_byte")?,
                float: address_of(library, "ompi_mpi_float")?,
                double: address_of(library, "ompi_mpi_double")?,
                sum: address_of(library, "ompi_mpi_op_sum")?,
                in_place: 1,
                ignore_status: 0,
                thread_serialized: 2,
            }));
        }

        let version = version_of(library)?;
        // MPICH's `mpi.h` refers to this function, so a library with that ABI must export it. One that
        // was built for a draft of the standard ABI has the name, but other constants.
        let has_mpich_symbols = address_of(library, "MPIR_Dup_fn").is_ok();
        ensure!(
            has_mpich_symbols && MPICH_FAMILY.iter().any(|name| version.contains(name)),
            Unsupported,
            "the MPI library '{}' has an unknown ABI: neither Open MPI's, MPICH's nor that of MPI 5. \
             {ADVICE}",
            version.lines().next().unwrap_or_default()
        );
        Ok(Self::Mpich(MPICH_CONSTANTS))
    }
}

fn missing_symbol(why: libloading::Error) -> Error {
    error!(Unsupported, "the MPI library lacks a part of MPI 3: {why}")
}

fn address_of(library: &Library, name: &str) -> Result<usize> {
    // SAFETY: only the symbol's address is used, so its type does not matter.
    let symbol = unsafe { library.get::<*mut c_void>(name.as_bytes()) }.map_err(missing_symbol)?;
    Ok(symbol.into_raw().expose_provenance())
}

/// The major version of the standard ABI, if the library has that ABI.
fn standard_version_of(library: &Library) -> Option<c_int> {
    type GetVersion = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: the signature is the standard's, which allows the call before MPI starts.
    unsafe {
        let get_version = library.get::<GetVersion>(b"MPI_Abi_get_version").ok()?;
        get_version(&raw mut major, &raw mut minor);
    }
    // A library of MPI 5 that has its maker's ABI answers -1.
    (major > 0).then_some(major)
}

/// How the library describes itself.
fn version_of(library: &Library) -> Result<String> {
    type GetVersion = unsafe extern "C" fn(*mut u8, *mut c_int) -> c_int;
    let mut text = vec![0_u8; 1 << 14];
    let mut len = 0;
    // SAFETY: the signature is the standard's. The function may be called before MPI starts, and
    // writes at most MPI_MAX_LIBRARY_VERSION_STRING bytes, which is 8192 or less.
    unsafe {
        let get_version =
            library.get::<GetVersion>(b"MPI_Get_library_version").map_err(missing_symbol)?;
        get_version(text.as_mut_ptr(), &raw mut len);
    }
    Ok(String::from_utf8_lossy(&text[..len as usize]).into())
}

/// Declares [`Functions`], with a field for each row `field = "C name"(argument types);`.
macro_rules! functions {
    ($($field:ident = $name:literal ($($argument:ty),*);)*) => {
        /// Pointers to MPI's functions. Each returns 0 on success.
        pub(super) struct Functions<H> {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        impl<H> Functions<H> {
            /// The pointers stay valid only as long as `library` stays loaded.
            pub fn load(library: &Library) -> Result<Self> {
                // SAFETY: each signature is the standard's, with `H` for every handle.
                unsafe {
                    Ok(Self { $($field: *library.get($name.as_bytes()).map_err(missing_symbol)?,)* })
                }
            }
        }
    };
}

// Arguments of `usize` are the pointers that stand for MPI_IN_PLACE and MPI_STATUS_IGNORE.
functions! {
    processor_name = "MPI_Get_processor_name"(*mut u8, *mut c_int);
    initialized = "MPI_Initialized"(*mut c_int);
    finalized = "MPI_Finalized"(*mut c_int);
    init_thread = "MPI_Init_thread"(*mut c_int, *mut *mut *mut c_char, c_int, *mut c_int);
    query_thread = "MPI_Query_thread"(*mut c_int);
    finalize = "MPI_Finalize"();
    abort = "MPI_Abort"(H, c_int);
    duplicate = "MPI_Comm_dup"(H, *mut H);
    rank = "MPI_Comm_rank"(H, *mut c_int);
    size = "MPI_Comm_size"(H, *mut c_int);
    test = "MPI_Test"(*mut H, *mut c_int, usize);
    probe = "MPI_Iprobe"(c_int, c_int, H, *mut c_int, usize);
    all_reduce = "MPI_Iallreduce"(usize, *mut u8, c_int, H, H, H, *mut H);
    reduce_scatter = "MPI_Ireduce_scatter_block"(usize, *mut u8, c_int, H, H, H, *mut H);
    all_gather = "MPI_Iallgather"(usize, c_int, H, *mut u8, c_int, H, H, *mut H);
    broadcast = "MPI_Ibcast"(*mut u8, c_int, H, c_int, H, *mut H);
    send = "MPI_Isend"(*mut u8, c_int, H, c_int, c_int, H, *mut H);
    receive = "MPI_Irecv"(*mut u8, c_int, H, c_int, c_int, H, *mut H);
}
