/* qemu-user looks under its root for a file that is opened, but not for one that access() asks about. */
#include <fcntl.h>
#include <unistd.h>

int access(const char *path, int mode) {
    int fd = open(path, O_RDONLY);
    return fd < 0 ? -1 : close(fd);
}
