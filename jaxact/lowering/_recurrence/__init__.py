"""The kernel that runs a whole recurrent loop, and the programs that it takes."""
