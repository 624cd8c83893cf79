//! A driver call that failed, and the names of CUDA's error codes.

use std::fmt;

/// The result of a driver call.
pub type DriverResult<T = ()> = Result<T, DriverError>;

/// A driver call that failed. Printing it needs no driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DriverError {
    /// The call's name.
    pub call: &'static str,
    /// Its `CUresult`.
    pub code: u32,
}

impl DriverError {
    /// `CUDA_ERROR_INVALID_VALUE`.
    pub const INVALID_VALUE: u32 = 1;
    /// `CUDA_ERROR_OUT_OF_MEMORY`.
    pub const OUT_OF_MEMORY: u32 = 2;
    /// `CUDA_ERROR_PEER_ACCESS_UNSUPPORTED`.
    pub const PEER_ACCESS_UNSUPPORTED: u32 = 217;
    /// `CUDA_ERROR_INVALID_HANDLE`.
    pub const INVALID_HANDLE: u32 = 400;
    /// `CUDA_ERROR_TOO_MANY_PEERS`.
    pub const TOO_MANY_PEERS: u32 = 711;
    /// `CUDA_ERROR_NOT_SUPPORTED`.
    pub const NOT_SUPPORTED: u32 = 801;
    /// `CUDA_ERROR_CAPTURED_EVENT`.
    pub const CAPTURED_EVENT: u32 = 907;
    /// `CUDA_ERROR_UNKNOWN`.
    pub const UNKNOWN: u32 = 999;
}

impl std::error::Error for DriverError {}

impl fmt::Display for DriverError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} failed with error {}", self.call, self.code)?;
        if let Some(name) = name(self.code) {
            write!(f, ", CUDA_ERROR_{name}")?;
        }
        // These names do not say enough by themselves.
        f.write_str(match self.code {
            4 => " (the driver is shutting down)",
            34 => " (only a stub of the driver is installed)",
            100 => " (no CUDA device)",
            101 => " (no such device)",
            500 => " (the driver lacks this function)",
            _ => "",
        })
    }
}

/// The `CUresult` values of CUDA 13.0. The driver's own `cuGetErrorName` would need a driver.
fn name(code: u32) -> Option<&'static str> {
    Some(match code {
        1 => "INVALID_VALUE",
        2 => "OUT_OF_MEMORY",
        3 => "NOT_INITIALIZED",
        4 => "DEINITIALIZED",
        5 => "PROFILER_DISABLED",
        6 => "PROFILER_NOT_INITIALIZED",
        7 => "PROFILER_ALREADY_STARTED",
        8 => "PROFILER_ALREADY_STOPPED",
        34 => "STUB_LIBRARY",
        36 => "CALL_REQUIRES_NEWER_DRIVER",
        46 => "DEVICE_UNAVAILABLE",
        100 => "NO_DEVICE",
        101 => "INVALID_DEVICE",
        102 => "DEVICE_NOT_LICENSED",
        200 => "INVALID_IMAGE",
        201 => "INVALID_CONTEXT",
        202 => "CONTEXT_ALREADY_CURRENT",
        205 => "MAP_FAILED",
        206 => "UNMAP_FAILED",
        207 => "ARRAY_IS_MAPPED",
        208 => "ALREADY_MAPPED",
        209 => "NO_BINARY_FOR_GPU",
        210 => "ALREADY_ACQUIRED",
        211 => "NOT_MAPPED",
        212 => "NOT_MAPPED_AS_ARRAY",
        213 => "NOT_MAPPED_AS_POINTER",
        214 => "ECC_UNCORRECTABLE",
        215 => "UNSUPPORTED_LIMIT",
        216 => "CONTEXT_ALREADY_IN_USE",
        217 => "PEER_ACCESS_UNSUPPORTED",
        218 => "INVALID_PTX",
        219 => "INVALID_GRAPHICS_CONTEXT",
        220 => "NVLINK_UNCORRECTABLE",
        221 => "JIT_COMPILER_NOT_FOUND",
        222 => "UNSUPPORTED_PTX_VERSION",
        223 => "JIT_COMPILATION_DISABLED",
        224 => "UNSUPPORTED_EXEC_AFFINITY",
        225 => "UNSUPPORTED_DEVSIDE_SYNC",
        226 => "CONTAINED",
        300 => "INVALID_SOURCE",
        301 => "FILE_NOT_FOUND",
        302 => "SHARED_OBJECT_SYMBOL_NOT_FOUND",
        303 => "SHARED_OBJECT_INIT_FAILED",
        304 => "OPERATING_SYSTEM",
        400 => "INVALID_HANDLE",
        401 => "ILLEGAL_STATE",
        402 => "LOSSY_QUERY",
        500 => "NOT_FOUND",
        600 => "NOT_READY",
        700 => "ILLEGAL_ADDRESS",
        701 => "LAUNCH_OUT_OF_RESOURCES",
        702 => "LAUNCH_TIMEOUT",
        703 => "LAUNCH_INCOMPATIBLE_TEXTURING",
        704 => "PEER_ACCESS_ALREADY_ENABLED",
        705 => "PEER_ACCESS_NOT_ENABLED",
        708 => "PRIMARY_CONTEXT_ACTIVE",
        709 => "CONTEXT_IS_DESTROYED",
        710 => "ASSERT",
        711 => "TOO_MANY_PEERS",
        712 => "HOST_MEMORY_ALREADY_REGISTERED",
        713 => "HOST_MEMORY_NOT_REGISTERED",
        714 => "HARDWARE_STACK_ERROR",
        715 => "ILLEGAL_INSTRUCTION",
        716 => "MISALIGNED_ADDRESS",
        717 => "INVALID_ADDRESS_SPACE",
        718 => "INVALID_PC",
        719 => "LAUNCH_FAILED",
        720 => "COOPERATIVE_LAUNCH_TOO_LARGE",
        721 => "TENSOR_MEMORY_LEAK",
        800 => "NOT_PERMITTED",
        801 => "NOT_SUPPORTED",
        802 => "SYSTEM_NOT_READY",
        803 => "SYSTEM_DRIVER_MISMATCH",
        804 => "COMPAT_NOT_SUPPORTED_ON_DEVICE",
        805 => "MPS_CONNECTION_FAILED",
        806 => "MPS_RPC_FAILURE",
        807 => "MPS_SERVER_NOT_READY",
        808 => "MPS_MAX_CLIENTS_REACHED",
        809 => "MPS_MAX_CONNECTIONS_REACHED",
        810 => "MPS_CLIENT_TERMINATED",
        811 => "CDP_NOT_SUPPORTED",
        812 => "CDP_VERSION_MISMATCH",
        900 => "STREAM_CAPTURE_UNSUPPORTED",
        901 => "STREAM_CAPTURE_INVALIDATED",
        902 => "STREAM_CAPTURE_MERGE",
        903 => "STREAM_CAPTURE_UNMATCHED",
        904 => "STREAM_CAPTURE_UNJOINED",
        905 => "STREAM_CAPTURE_ISOLATION",
        906 => "STREAM_CAPTURE_IMPLICIT",
        907 => "CAPTURED_EVENT",
        908 => "STREAM_CAPTURE_WRONG_THREAD",
        909 => "TIMEOUT",
        910 => "GRAPH_EXEC_UPDATE_FAILURE",
        911 => "EXTERNAL_DEVICE",
        912 => "INVALID_CLUSTER_SIZE",
        913 => "FUNCTION_NOT_LOADED",
        914 => "INVALID_RESOURCE_TYPE",
        915 => "INVALID_RESOURCE_CONFIGURATION",
        916 => "KEY_ROTATION",
        999 => "UNKNOWN",
        _ => return None,
    })
}
