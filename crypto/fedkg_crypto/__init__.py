"""Certificates, signatures, masks and the secure sum. Nothing here touches files, sockets or torch."""
