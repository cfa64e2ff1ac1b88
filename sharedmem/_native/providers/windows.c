/* The provider that asks Windows directly. No NPU can map its memory, but other processes and the sim backend can. */
#include <string.h>

#include "provider.h"

static int allocate(const provider *self, size_t size, os_mapping *out) { return os_map_section(size, out); }
static void release(const provider *self, const os_mapping *mapping) { os_unmap(mapping); }

static const provider section = {.name = "section", .allocate = allocate, .release = release, .gives_zeros = true};

const provider *provider_of_system(const char *name) { return strcmp(name, section.name) ? NULL : &section; }
