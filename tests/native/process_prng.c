/* The one function of bcryptprimitives.dll that Rust programs import, such as safetensors. Wine 8 lacks it. */
#include <windows.h>

BOOLEAN WINAPI SystemFunction036(void *buffer, ULONG nbytes);

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *buffer, SIZE_T nbytes) {
    return SystemFunction036(buffer, (ULONG)nbytes);
}
