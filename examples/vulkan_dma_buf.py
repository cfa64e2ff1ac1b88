"""Gives a GPU two shared arrays by their dma-bufs, through Vulkan, and has it copy one into the other.

It needs the `rpcmem` or `dma_heap` provider, a driver with VK_EXT_external_memory_dma_buf, and `pip install vulkan`.
"""

import os

import numpy as np
import vulkan as vk

import sharedmem as sm

EXTENSIONS = ["VK_KHR_external_memory_fd", "VK_EXT_external_memory_dma_buf"]
DMA_BUF = vk.VK_EXTERNAL_MEMORY_HANDLE_TYPE_DMA_BUF_BIT_EXT
USAGE = (
    vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT | vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
)


def imported(device, array: np.ndarray):
    """Return a VkBuffer over a contiguous shared array, and its VkDeviceMemory. The array must outlive both."""
    place = sm.locate(array)
    external = vk.VkExternalMemoryBufferCreateInfo(handleTypes=DMA_BUF)
    buffer = vk.vkCreateBuffer(device, vk.VkBufferCreateInfo(pNext=external, size=place.nbytes, usage=USAGE), None)
    needs = vk.vkGetBufferMemoryRequirements(device, buffer)
    if place.offset % needs.alignment:
        raise ValueError(f"this GPU needs sm.empty(..., alignment={needs.alignment})")
    offered = vk.vkGetDeviceProcAddr(device, "vkGetMemoryFdPropertiesKHR")(device, DMA_BUF, place.fd)
    memory_type = (needs.memoryTypeBits & offered.memoryTypeBits).bit_length() - 1

    # Vulkan closes the fd that it is given. It is the whole region's, so only the offset protects other arrays.
    source = vk.VkImportMemoryFdInfoKHR(handleType=DMA_BUF, fd=os.dup(place.fd))
    request = vk.VkMemoryAllocateInfo(pNext=source, allocationSize=place.region_nbytes, memoryTypeIndex=memory_type)
    memory = vk.vkAllocateMemory(device, request, None)
    vk.vkBindBufferMemory(device, buffer, memory, place.offset)
    return buffer, memory


def copy_on_gpu(device, source, target, nbytes: int) -> None:
    pool = vk.vkCreateCommandPool(device, vk.VkCommandPoolCreateInfo(queueFamilyIndex=0), None)
    commands = vk.vkAllocateCommandBuffers(
        device, vk.VkCommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
    )
    vk.vkBeginCommandBuffer(commands[0], vk.VkCommandBufferBeginInfo())
    vk.vkCmdCopyBuffer(commands[0], source, target, 1, [vk.VkBufferCopy(0, 0, nbytes)])
    written = vk.VkMemoryBarrier(
        srcAccessMask=vk.VK_ACCESS_TRANSFER_WRITE_BIT, dstAccessMask=vk.VK_ACCESS_HOST_READ_BIT
    )
    stages = vk.VK_PIPELINE_STAGE_TRANSFER_BIT, vk.VK_PIPELINE_STAGE_HOST_BIT
    vk.vkCmdPipelineBarrier(commands[0], *stages, 0, 1, [written], 0, None, 0, None)
    vk.vkEndCommandBuffer(commands[0])
    queue = vk.vkGetDeviceQueue(device, 0, 0)
    vk.vkQueueSubmit(queue, 1, [vk.VkSubmitInfo(pCommandBuffers=[commands[0]])], None)
    vk.vkQueueWaitIdle(queue)
    vk.vkDestroyCommandPool(device, pool, None)


def main() -> None:
    application = vk.VkApplicationInfo(apiVersion=vk.VK_MAKE_VERSION(1, 1, 0))
    instance = vk.vkCreateInstance(vk.VkInstanceCreateInfo(pApplicationInfo=application), None)
    queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=0, pQueuePriorities=[1.0])
    wanted = vk.VkDeviceCreateInfo(pQueueCreateInfos=[queue], ppEnabledExtensionNames=EXTENSIONS)
    device = vk.vkCreateDevice(vk.vkEnumeratePhysicalDevices(instance)[0], wanted, None)

    neighbour, source, target = (sm.zeros((256, 256), "float32") for _ in range(3))
    on_gpu = [imported(device, array) for array in (source, target)]
    with sm.Buffer.from_address(source.ctypes.data).cpu_access():
        source[...] = np.random.default_rng(0).random(source.shape)
    copy_on_gpu(device, on_gpu[0][0], on_gpu[1][0], source.nbytes)
    with sm.Buffer.from_address(target.ctypes.data).cpu_access(write=False):
        print(f"the GPU wrote the target: {np.array_equal(source, target)}")
    is_beside = sm.locate(neighbour).fd == sm.locate(target).fd
    print(f"another array in the same fd is untouched: {is_beside and not neighbour.any()}")

    for buffer, memory in on_gpu:
        vk.vkDestroyBuffer(device, buffer, None)
        vk.vkFreeMemory(device, memory, None)
    vk.vkDestroyDevice(device, None)
    vk.vkDestroyInstance(instance, None)


if __name__ == "__main__":
    main()
