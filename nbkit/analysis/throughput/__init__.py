"""Will the accelerator wait for data?"""
